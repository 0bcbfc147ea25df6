"""This has only the rotary embedding of FlashAttention's layers."""
