"""Operations. Each class holds its attributes, its output shape, its cost and its formula."""

from tunebench.ir.ops.attention import *  # noqa: F403
from tunebench.ir.ops.base import *  # noqa: F403
from tunebench.ir.ops.elementwise import *  # noqa: F403
from tunebench.ir.ops.excitation import *  # noqa: F403
from tunebench.ir.ops.functions import *  # noqa: F403
from tunebench.ir.ops.norms import *  # noqa: F403
from tunebench.ir.ops.pooling import *  # noqa: F403
from tunebench.ir.ops.products import *  # noqa: F403
from tunebench.ir.ops.ranking import *  # noqa: F403
from tunebench.ir.ops.recurrent import *  # noqa: F403
from tunebench.ir.ops.reductions import *  # noqa: F403
from tunebench.ir.ops.speech import *  # noqa: F403
from tunebench.ir.ops.tokens import *  # noqa: F403
from tunebench.ir.ops.windows import *  # noqa: F403
