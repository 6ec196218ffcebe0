"""Launch scripts of verl and TTRL. docs/verl.md describes what they mean here."""
