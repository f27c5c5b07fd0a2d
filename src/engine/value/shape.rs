//! Compares two values of a type that need not have `PartialEq`, by what they tell a serializer.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde::{
    Serialize, Serializer,
    ser::{self, Error as _},
};
use serde_json::Error;

pub(super) struct Shape {
    /// It ignores the order of elements, which JSON keeps and a `HashSet` does not.
    pub(super) digest: u64,
    /// For each `null` in the value's JSON, how many `Some` are around it.
    pub(super) somes: Vec<u8>,
}

impl Shape {
    /// `None` if the value does not serialise, or has a float that JSON would make `null`.
    pub(super) fn of(value: &(impl Serialize + ?Sized)) -> Option<Self> {
        let mut somes = Vec::new();
        let digest = value.serialize(Walk::new(&mut somes)).ok()?;
        Some(Self { digest, somes })
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

struct Walk<'a> {
    somes: &'a mut Vec<u8>,
    /// How many `Some` are directly around this value.
    depth: u8,
}

impl<'a> Walk<'a> {
    fn new(somes: &'a mut Vec<u8>) -> Self {
        Self { somes, depth: 0 }
    }

    fn null(self, kind: &str) -> Result<u64, Error> {
        self.somes.push(self.depth);
        Ok(hash(kind))
    }

    fn parts(self, kind: impl Hash) -> Result<Parts<'a>, Error> {
        let (somes, sum, key) = (self.somes, hash(kind), 0);
        Ok(Parts { somes, sum, key })
    }
}

struct Parts<'a> {
    somes: &'a mut Vec<u8>,
    sum: u64,
    /// That of the map's key whose value comes next.
    key: u64,
}

impl Parts<'_> {
    fn add(&mut self, key: impl Hash, value: &(impl Serialize + ?Sized)) -> Result<(), Error> {
        let value = value.serialize(Walk::new(self.somes))?;
        self.sum = self.sum.wrapping_add(hash((key, value)));
        Ok(())
    }
}

macro_rules! leaves {
    ($($method:ident($type:ty))*) => {$(
        fn $method(self, value: $type) -> Result<u64, Error> {
            Ok(hash((stringify!($type), value)))
        }
    )*};
}

macro_rules! floats {
    ($($method:ident($type:ty))*) => {$(
        fn $method(self, value: $type) -> Result<u64, Error> {
            let digest = value.is_finite().then(|| hash((stringify!($type), value.to_bits())));
            digest.ok_or_else(|| Error::custom("not finite"))
        }
    )*};
}

macro_rules! compounds {
    ($($method:ident($($name:ident: $type:ty),*; $length:ty))*) => {$(
        fn $method(self, $($name: $type,)* _: $length) -> Result<Parts<'a>, Error> {
            self.parts((stringify!($method), $($name),*))
        }
    )*};
}

impl<'a> Serializer for Walk<'a> {
    type Ok = u64;
    type Error = Error;
    type SerializeSeq = Parts<'a>;
    type SerializeTuple = Parts<'a>;
    type SerializeTupleStruct = Parts<'a>;
    type SerializeTupleVariant = Parts<'a>;
    type SerializeMap = Parts<'a>;
    type SerializeStruct = Parts<'a>;
    type SerializeStructVariant = Parts<'a>;

    leaves! {
        serialize_bool(bool) serialize_char(char) serialize_str(&str) serialize_bytes(&[u8])
        serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64) serialize_i128(i128)
        serialize_u8(u8) serialize_u16(u16) serialize_u32(u32) serialize_u64(u64) serialize_u128(u128)
    }

    floats! { serialize_f32(f32) serialize_f64(f64) }

    compounds! {
        serialize_seq(; Option<usize>)
        serialize_map(; Option<usize>)
        serialize_tuple(; usize)
        serialize_tuple_struct(name: &'static str; usize)
        serialize_struct(name: &'static str; usize)
        serialize_tuple_variant(name: &'static str, index: u32, variant: &'static str; usize)
        serialize_struct_variant(name: &'static str, index: u32, variant: &'static str; usize)
    }

    fn serialize_none(self) -> Result<u64, Error> {
        self.null("None")
    }

    fn serialize_unit(self) -> Result<u64, Error> {
        self.null("()")
    }

    fn serialize_unit_struct(self, name: &'static str) -> Result<u64, Error> {
        self.null(name)
    }

    fn serialize_some<T: Serialize + ?Sized>(mut self, value: &T) -> Result<u64, Error> {
        self.depth = self.depth.saturating_add(1);
        Ok(hash(("Some", value.serialize(self)?)))
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        value: &T,
    ) -> Result<u64, Error> {
        Ok(hash((name, value.serialize(self)?)))
    }

    fn serialize_unit_variant(self, name: &str, index: u32, _: &str) -> Result<u64, Error> {
        Ok(hash((name, index)))
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        index: u32,
        _: &'static str,
        value: &T,
    ) -> Result<u64, Error> {
        Ok(hash((name, index, value.serialize(Walk::new(self.somes))?)))
    }
}

macro_rules! parts {
    ($($trait:ident::$method:ident($($key:ident)?))*) => {$(
        impl ser::$trait for Parts<'_> {
            type Ok = u64;
            type Error = Error;

            fn $method<T: Serialize + ?Sized>(
                &mut self,
                $($key: &'static str,)?
                value: &T,
            ) -> Result<(), Error> {
                self.add(($($key,)?), value)
            }

            fn end(self) -> Result<u64, Error> {
                Ok(self.sum)
            }
        }
    )*};
}

parts! {
    SerializeSeq::serialize_element()
    SerializeTuple::serialize_element()
    SerializeTupleStruct::serialize_field()
    SerializeTupleVariant::serialize_field()
    SerializeStruct::serialize_field(key)
    SerializeStructVariant::serialize_field(key)
}

impl ser::SerializeMap for Parts<'_> {
    type Ok = u64;
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), Error> {
        self.key = key.serialize(Walk::new(self.somes))?;
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        self.add(self.key, value)
    }

    fn end(self) -> Result<u64, Error> {
        Ok(self.sum)
    }
}
