"""The local web page: live labels, labelling and versions."""
