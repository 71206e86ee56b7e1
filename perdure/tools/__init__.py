"""What the model can call, and the runner that makes each call happen once."""
