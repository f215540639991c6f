from unitjax.backend.plain import Backend

Numerics = Backend
