"""Every check and benchmark that needs a GPU, as one queue that goes on where it stopped."""
