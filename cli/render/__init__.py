"""Results as people read them: tables, progress bars and pages."""
