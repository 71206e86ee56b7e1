"""One model step: which model, at what cost, with how much of the past, and what to do when it fails."""
