"""Refusals that a caller of the API is told as they are."""

from http import HTTPStatus

from sledger.errors import InputError


class ApiError(InputError):
    status = HTTPStatus.BAD_REQUEST


class UnknownCallerError(ApiError):
    status = HTTPStatus.UNAUTHORIZED


class DeniedError(ApiError):
    status = HTTPStatus.FORBIDDEN


class NotFoundError(ApiError):
    status = HTTPStatus.NOT_FOUND


class NotNowError(ApiError):
    status = HTTPStatus.CONFLICT


class TooManyError(ApiError):
    status = HTTPStatus.TOO_MANY_REQUESTS
