"""Small files of each kind."""

import base64

import tercet


def encoded(content):
    return base64.b64encode(content).decode()


GIF = tercet.ImagePart("image/gif", "R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")
PDF = tercet.FilePart("application/pdf", encoded(b"%PDF-1.4\n<< /Type /Page >>"), "order.pdf")
NOTES = tercet.FilePart("text/plain", encoded("Café at nine".encode()), "notes.txt")
