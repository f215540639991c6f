"""The layers that every model is built from. States are float32 [row, channel, time, width].

Axes: B rows, C channels, T frames, D width, H heads, K a head's width, S cache slots or source frames, V symbols.
"""
