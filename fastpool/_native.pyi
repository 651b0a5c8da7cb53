from typing import final

from _typeshed import WriteableBuffer

@final
class Native: ...

def native(function: object, user_data: int | WriteableBuffer | None = None) -> Native: ...
