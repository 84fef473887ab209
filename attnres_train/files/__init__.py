"""Reading and writing files: safely, in any encoding that an editor saves, and as safetensors."""
