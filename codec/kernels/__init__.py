"""The compiled inner loops, and the plain numpy twin that tests hold them to."""
