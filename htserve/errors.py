"""The failure that is the user's to mend."""


class UserError(Exception):
    """A bad file, flag or request. Its message gives the cause and the remedy, and is shown without a traceback."""
