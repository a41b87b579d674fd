"""Takes every config of a framework's own zoo through rpnkit. It needs that framework, and is no part of CI."""
