"""The data of each event type, by subject. These classes are the stored format: use them through `events`."""
