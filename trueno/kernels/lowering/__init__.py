"""Turns nodes into launches. A dispatcher is composed of parts, each for a family of ops."""
