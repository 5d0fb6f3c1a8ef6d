"""Both kernels condense the same input in the same way, however it is chunked."""

ROOM = 1 << 30
_WORDS = r"""
    alice bob carol dave erin frank user from to failed ok not up error status code level GET HTTP/1.1 Mar ms KB
    0 1 7 200 404 503 137 -3 0.25 0x1f 3/3 0/3 eth0 10.0.0.7 fe80::1 09:00:01 2026-03-02 E0302 <11> /a/b /a/7?x=1 a.b
    curl/8.1 Größe 日本 linkDown time id msg = = : " " ' ( ) [ ] { } , . .. \n \t \" \ at
"""
PIECES = [*_WORDS.split(), "\n", "\t", "\n\t", "\x1b[31m", "\x1b", "\r"]
