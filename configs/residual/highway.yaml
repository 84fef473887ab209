# A gate on each channel trades the stream for the output.
name: highway
