"""Times unitjax, and fairseq beside it."""
