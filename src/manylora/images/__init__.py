"""Images, from a URL or a file to the arrays and the placeholders that a model takes."""
