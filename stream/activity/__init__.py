"""Event detection: activity in zones (`detector`), and rhythm and stalls (`machine`)."""
