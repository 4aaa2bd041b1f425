"""One function for each command, and the model object. Python users, the command line and the server all call these."""
