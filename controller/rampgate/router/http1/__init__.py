"""HTTP/1.1 and HTTP/1.0, behind the interfaces of `clients` and `calls`."""
