"""`bertc serve`: JSON endpoints and a web page for bundles. It needs the `serve` extra."""
