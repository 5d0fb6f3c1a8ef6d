"""`sidecar web`: pages and a JSON API in front of `recall` and `report`."""
