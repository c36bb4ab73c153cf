"""HTML, SVG and PNG from numbers. Everything here returns `Markup`, which escapes any text that is put into it."""
