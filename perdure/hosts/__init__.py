"""A host is a home and the workers that share it. A session runs on the host that has its workspace."""
