"""One command that says what a conversion changed: the model beside its own host."""
