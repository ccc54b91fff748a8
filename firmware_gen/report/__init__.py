"""The page layout, Jinja macros and rendering that the HTML reports of `qat` and `firmware_gen` share."""
