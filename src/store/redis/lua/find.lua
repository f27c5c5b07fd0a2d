-- The start of each script that looks at a row. `layout.rs` describes the bytes.

local key = KEYS[1]
local HEADER, NO_LEASE = '>Bc8dddI4', 2 ^ 50

local function clock()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- The reply, or nil if the key has another type.
local function try(...)
  local reply = redis.pcall(...)
  if type(reply) ~= 'table' then
    return reply
  elseif not reply.err:find('WRONGTYPE') then
    error(reply)
  end
end

-- The key's header and head, or false if it is absent, and whether it is not a string. Asking for
-- the type costs a command, and keeps errors out of the server's statistics.
local function fetch(asks_type)
  asks_type = asks_type and redis.acl_check_cmd('TYPE', key)
  if not asks_type or redis.call('TYPE', key).ok ~= 'hash' then
    local value = try('GET', key)
    if value ~= nil then
      return value, false
    end
  end
  return try('HGET', key, 'head') or '', true
end

-- The key's value, version and expiry. With a sound header, also the three numbers in that.
local function find(asks_type)
  local value, is_hash = fetch(asks_type)
  local expiry = redis.call('PEXPIRETIME', key)
  if not value then
    return false, '', expiry
  elseif #value > 37 and expiry > 0 then
    local format, version, began, margin, sum, count = struct.unpack(HEADER, value)
    if format == 3 and sum == began + margin + count + 1 and (is_hash or count == 0) then
      return value, version, expiry, began < 0 and expiry + began or began, margin, count, is_hash
    end
  end
  -- It covers the expiry, since that is all that an old renewal changes.
  local version = redis.sha1hex(value .. expiry):sub(1, 16):gsub('..', function(digits)
    return string.char(tonumber(digits, 16))
  end)
  local is_old = not is_hash and expiry > 0 and value:find('^[\1\2]')
  return is_old and value or '', version, expiry
end

