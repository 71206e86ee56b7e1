"""One module per wire protocol. Each only translates to and from the stored form."""
