"""`make e2e`: the path of docs/guides/kubernetes.md, on a real kubelet."""
