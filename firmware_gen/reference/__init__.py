"""A reference interpreter that implements TFLite Micro's integer arithmetic in NumPy, with one function per operator.

`firmware_gen verify` checks the generated firmware against this interpreter. To keep that check independent, the
interpreter shares no pass, lookup table or kernel with the model compiler.
"""
