# Copy `components` into your own description, and refer to them as `/payments` does here.
# Where an operation has its own 400, 409, 422 or 500, add this content type and header to it.
# For browsers, CORS must allow `Idempotency-Key` and expose the headers in `components`.
openapi: 3.1.0
info:
  title: Idempotency keys
  version: "1"

paths:
  /payments:
    post:
      summary: An operation that is safe to retry
      parameters:
        - $ref: "#/components/parameters/IdempotencyKey"
      responses:
        "201":
          description: The operation's own response, or a replay of it.
          headers:
            Idempotency-Replayed: { $ref: "#/components/headers/IdempotencyReplayed" }
        "400": { $ref: "#/components/responses/IdempotencyBadRequest" }
        "409": { $ref: "#/components/responses/IdempotencyInProgress" }
        "413": { $ref: "#/components/responses/IdempotencyTooLarge" }
        "422": { $ref: "#/components/responses/IdempotencyKeyReused" }
        "500": { $ref: "#/components/responses/IdempotencyServerError" }
        "503": { $ref: "#/components/responses/IdempotencyUnavailable" }

components:
  parameters:
    IdempotencyKey:
      name: Idempotency-Key
      in: header
      required: false # true on a route with `require_key(true)`
      description: >-
        Names one operation, such as a random UUID. Send the same key and request on every retry:
        the work starts at most once, and retries get the first response for 24 hours.
      schema:
        type: string
        minLength: 1
        maxLength: 255
        pattern: "^[ -~]+$"
      example: 3f2c9a1e-6b7d-4c58-9e04-a1d5b8c7f260

  headers:
    IdempotencyReplayed:
      description: Present when this is the stored response to an earlier request with the key.
      schema: { type: boolean, const: true }
    IdempotencyError:
      description: Present when the request was refused over its key. It is the same as the body's `code`.
      schema: { $ref: "#/components/schemas/IdempotencyErrorCode" }
    IdempotencyPending:
      description: Present on a failure that the server will try to finish by itself. Keep the key.
      schema: { type: boolean, const: true }
    RetryAfter:
      description: How many seconds to wait before retrying with the same key.
      schema: { type: integer, minimum: 0 }

  responses:
    IdempotencyBadRequest:
      description: >-
        `key_missing`, `key_invalid`, `caller_unknown` or `request_unreadable`. The work did not
        start.
      headers:
        Idempotency-Error: { $ref: "#/components/headers/IdempotencyError" }
      content:
        application/problem+json:
          schema: { $ref: "#/components/schemas/IdempotencyProblem" }
    IdempotencyInProgress:
      description: "`request_in_progress`. Retry with the same key to get the response."
      headers:
        Idempotency-Error: { $ref: "#/components/headers/IdempotencyError" }
        Retry-After: { $ref: "#/components/headers/RetryAfter" }
      content:
        application/problem+json:
          schema: { $ref: "#/components/schemas/IdempotencyProblem" }
    IdempotencyTooLarge:
      description: "`request_too_large`. The work did not start."
      headers:
        Idempotency-Error: { $ref: "#/components/headers/IdempotencyError" }
      content:
        application/problem+json:
          schema: { $ref: "#/components/schemas/IdempotencyProblem" }
    IdempotencyKeyReused:
      description: "`key_reused`. The key belongs to another method, path, query or body."
      headers:
        Idempotency-Error: { $ref: "#/components/headers/IdempotencyError" }
      content:
        application/problem+json:
          schema: { $ref: "#/components/schemas/IdempotencyProblem" }
    IdempotencyServerError:
      description: >-
        With `response_not_stored`, `response_erased`, `handler_failed` or `outcome_unknown`, the
        work may have happened: look it up before using a new key. With `misconfigured`, retry with
        the same key once the server is fixed.
      headers:
        Idempotency-Error: { $ref: "#/components/headers/IdempotencyError" }
      content:
        application/problem+json:
          schema: { $ref: "#/components/schemas/IdempotencyProblem" }
    IdempotencyUnavailable:
      description: "`store_unavailable` or `overloaded`. Retry with the same key."
      headers:
        Idempotency-Error: { $ref: "#/components/headers/IdempotencyError" }
        Retry-After: { $ref: "#/components/headers/RetryAfter" }
      content:
        application/problem+json:
          schema: { $ref: "#/components/schemas/IdempotencyProblem" }

  schemas:
    IdempotencyProblem:
      description: An RFC 9457 problem document.
      type: object
      required: [type, title, status, detail, code]
      properties:
        type:
          description: A URI that ends in `#` and the code.
          type: string
          format: uri
        title:
          type: string
        status:
          type: integer
        detail:
          description: What to do next, in words for people.
          type: string
        original_status:
          description: With `response_not_stored`, the status of the response that was lost.
          type: integer
        code: { $ref: "#/components/schemas/IdempotencyErrorCode" }
    IdempotencyErrorCode:
      description: What to branch on. More codes may be added.
      type: string
      enum:
        - request_in_progress
        - key_reused
        - key_missing
        - key_invalid
        - caller_unknown
        - misconfigured
        - request_too_large
        - request_unreadable
        - store_unavailable
        - overloaded
        - response_not_stored
        - handler_failed
        - outcome_unknown
        - response_erased
