"""Of FlashAttention's other operators, rotary embedding."""
