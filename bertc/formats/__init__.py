"""Facts about file formats that `readers` and `documents` share."""
