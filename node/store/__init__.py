"""What a node holds: manifests, patches and weights, on disk or in memory."""
