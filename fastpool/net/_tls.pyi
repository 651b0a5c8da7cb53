import ssl
from typing import final

def check_context(context: object, server_side: bool) -> None: ...

@final
class Tls:
    def __init__(
        self, context: ssl.SSLContext, server_side: bool, hostname: str | None = None
    ) -> None: ...
