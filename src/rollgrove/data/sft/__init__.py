"""The data of supervised fine-tuning (SFT): from a row's completion or messages to token ids and a loss mask."""
