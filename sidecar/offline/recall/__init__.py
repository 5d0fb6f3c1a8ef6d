"""`sidecar recall`: finding retained records, and sending them on."""
