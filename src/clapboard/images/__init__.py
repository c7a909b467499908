"""The image pipeline that export, the live nodes and the web pages share: image messages to pixels."""
