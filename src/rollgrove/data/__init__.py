"""From files of rows to checked, tokenised prompts."""
