"""Members behind one link, and how the publisher gets one copy of a patch to each such site."""
