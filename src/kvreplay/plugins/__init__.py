"""The classes that users subclass, and loading them."""
