"""Parsers of files into documents, spelling pairs, tagged lines, labelled rows, questions and terms."""
