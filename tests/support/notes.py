"""A listener for the tests of what a job tells the user."""

from lora_parity.core.events import LogListener


class Notes(LogListener):
    def __init__(self):
        self.texts = []

    def note(self, text):
        self.texts.append(text)
