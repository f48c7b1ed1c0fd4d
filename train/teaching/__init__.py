"""Teaching new attributes from words: a vision-language teacher labels images, and the tip learns from it."""
