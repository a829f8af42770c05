"""The version, in a file that setuptools and CMake can read without importing torch."""

__version__ = "0.1.0"
