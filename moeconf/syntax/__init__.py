"""From text to values that remember where they stood. It knows no trainer and no Megatron."""
