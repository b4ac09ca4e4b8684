"""Between text and tokens: the tokenizer, the chat template, the reply's parsers and the grammars that bind it."""
