"""Getting output to its destination: the send queue, the response cache, acknowledgements and back-pressure."""
