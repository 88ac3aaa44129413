"""Trading pieces, blocks and blobs with neighbours and with a mirror."""
