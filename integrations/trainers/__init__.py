"""Publishing from training frameworks. Users import these by the names one level up."""
