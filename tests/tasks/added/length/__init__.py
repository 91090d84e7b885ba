"""A toy kind of task, and the worked example of docs/design.md: how many tokens does a text have?"""
